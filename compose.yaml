# `docker compose up` runs a whole cluster. docs/deploy.md has the profiles. Needs Compose 2.24.
name: tokenroom

x-service: &service
  build: .
  env_file:
    - &settings { path: .env, required: false }
  networks: [aria-llm]
  uts: host # a box is named after its machine, not after a container that gets replaced
  restart: unless-stopped
  stop_grace_period: 75s # the limits drain_s and engine_stop_s, and some to spare
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging: { driver: local } # unlike the default, it rotates

x-health: &health
  interval: 15s
  timeout: 10s
  start_period: 15m # the first start downloads an engine and a model

x-gateway: &gateway
  <<: *service
  env_file:
    # With GATEWAY_ADDRESS there is no such file, so the gateway does not start without a key.
    - { path: "deploy/${GATEWAY_ADDRESS:+not-}keyless.env", required: false }
    - *settings
  networks:
    aria-llm: { aliases: [openai-rvs-wrapper] }
  ports:
    - &gateway-port "${GATEWAY_ADDRESS:-127.0.0.1}:${TOKENROOM_GATEWAY_PORT:-8099}:8099"
  healthcheck:
    <<: *health
    test: [CMD, python, /opt/healthcheck.py, "8099"]

x-hub: &hub
  <<: *gateway
  ports:
    - *gateway-port
    # The same inside and out, because invitations name the port that the relay listens on.
    - "${RELAY_ADDRESS:-127.0.0.1}:${TOKENROOM_RELAY_PORT:-8444}:${TOKENROOM_RELAY_PORT:-8444}"

x-gpus: &gpus
  resources:
    reservations:
      devices: [{ driver: nvidia, count: all, capabilities: [gpu] }]

# A variable with a value overrules .env, which may also serve a tokenroom outside Docker.
# One without may come from the shell too.
x-variables:
  common: &variables
    TOKENROOM_HOME: /var/lib/tokenroom
    TOKENROOM_CACHE: /var/cache/tokenroom
    RVS_URL:
    RVS_HOST:
    RVS_PORT:
    RVS_TLS:
    RVS_TOKEN:
  gateway: &gateway-variables
    <<: *variables
    WRAPPER_API_KEY:
    TOKENROOM_GATEWAY_HOST: 0.0.0.0
    TOKENROOM_GATEWAY_PORT: "8099"
    TOKENROOM_ALLOWED_HOSTS: openai-rvs-wrapper,${TOKENROOM_ALLOWED_HOSTS:-}
  hub: &hub-variables
    <<: *gateway-variables
    TOKENROOM_RELAY_HOST: 0.0.0.0
    TOKENROOM_RELAY_PORT: ${TOKENROOM_RELAY_PORT:-8444}
    RVS_URL: "" # so that commands in the container find its own relay
    RVS_HOST: ""
    RVS_PORT: ""

services:
  cluster:
    <<: *hub
    profiles: ["", cluster] # the empty profile is active only while no other is
    command: [up]
    environment:
      <<: *hub-variables
      TOKENROOM_COMMAND: docker compose exec cluster tokenroom
    volumes: [home:/var/lib/tokenroom, cpu-cache:/var/cache/tokenroom]

  gpu-cluster:
    <<: *hub
    profiles: [gpu-cluster]
    command: [up]
    environment:
      <<: *hub-variables
      TOKENROOM_COMMAND: docker compose exec gpu-cluster tokenroom
    volumes: [home:/var/lib/tokenroom, gpu-cache:/var/cache/tokenroom]
    deploy: *gpus

  hub:
    <<: *hub
    profiles: [hub]
    command: [up, --no-box]
    environment:
      <<: *hub-variables
      TOKENROOM_COMMAND: docker compose exec hub tokenroom
    volumes: [home:/var/lib/tokenroom, cpu-cache:/var/cache/tokenroom]

  box:
    <<: *service
    profiles: [box]
    command: [box]
    environment:
      <<: *variables
      TOKENROOM_BOX_HOST: 127.0.0.1
      TOKENROOM_BOX_PORT: "8081"
    volumes: [box-home:/var/lib/tokenroom, gpu-cache:/var/cache/tokenroom]
    deploy: *gpus
    healthcheck:
      <<: *health
      test: [CMD, python, /opt/healthcheck.py, "8081"]

  gateway:
    <<: *gateway
    profiles: [gateway]
    command: [gateway]
    environment: *gateway-variables
    volumes: [gateway-home:/var/lib/tokenroom, cpu-cache:/var/cache/tokenroom]

networks:
  aria-llm: { name: aria-llm }

volumes:
  home:
  box-home:
  gateway-home:
  # Two, because a cache keeps the llama-server that suited whoever filled it.
  cpu-cache:
  gpu-cache:
