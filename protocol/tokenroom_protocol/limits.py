"""The limits on every size, queue and wait."""

from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

KIB = 1024
MIB = 1024 * KIB

PIECE_BYTES = 32 * KIB
"""A larger frame travels in pieces of this size, so that other frames can pass it."""

_YEAR_S = 365 * 24 * 3600

Count = Annotated[int, Field(gt=0, lt=2**50)]
Seconds = Annotated[float, Field(gt=0, le=_YEAR_S)]


class Limits(BaseModel):
    """docs/settings.md says what each limit bounds and what happens past it."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    # Frames
    frame_bytes: Count = 16 * MIB
    envelope_bytes: Count = 64 * KIB
    request_id_bytes: Count = 16 * KIB
    json_depth: Annotated[int, Field(ge=8, le=250)] = 128  # orjson writes no deeper than 254

    # Relay and links
    backlog_bytes: Count = 64 * MIB
    write_stall_s: Seconds = 20
    room_peers: Count = 4096
    relay_peers: Count = 16384
    link_silence_s: Seconds = 15
    link_reply_s: Seconds = 3
    bridge_silence_s: Seconds = 3
    peer_frames_per_s: Count = 2000
    line_cache_bytes: Count = 64 * MIB
    line_cache_s: Seconds = 3600
    relay_cache_bytes: Count = 256 * MIB

    # Members and the forwarder
    invitation_s: Seconds = 24 * 3600
    member_changes: Count = 4096
    members_save_s: Seconds = 30
    near_retry_s: Seconds = 10
    forward_connections: Count = 4096
    forward_idle_s: Seconds = 60

    # Requests
    waiting_per_model: Count = 1024
    waiting_bytes: Count = 512 * MIB
    attempts: Count = 3
    deadline_s: Seconds = 600
    list_timeout_s: Seconds = 6
    choices: Count = 128
    request_tools: Count = 4096
    request_items: Count = 16384
    image_pixels: Count = 64_000_000
    schema_nodes: Count = 20_000
    batch_s: Annotated[float, Field(ge=0, le=1)] = 0.006
    resume_s: Seconds = 30
    resume_bytes: Count = 64 * MIB

    # Audio
    audio_bytes: Count = 25 * MIB
    audio_s: Seconds = 2 * 3600
    audio_memory_bytes: Count = 1024 * MIB
    audio_decode_s: Seconds = 300
    audio_window_s: Seconds = 480

    # Boxes and engines
    heartbeat_s: Seconds = 1
    box_suspect_s: Seconds = 0.5
    box_silence_s: Seconds = 4
    box_grace_s: Seconds = 10
    legacy_poll_s: Seconds = 5
    release_list_s: Seconds = 5
    engine_download_stall_s: Seconds = 15
    engine_start_s: Seconds = 600
    engine_listen_s: Seconds = 30
    engine_stop_s: Seconds = 5
    engine_silence_s: Seconds = 120
    card_failures: Count = 3
    quarantine_s: Seconds = 300
    drain_s: Seconds = 60
    release_s: Seconds = 1.5
    slow_after_s: Seconds = 30
    slow_tokens_per_s: Annotated[float, Field(gt=0)] = 2
    command_age_s: Seconds = 300

    # Pausing, yielding and sleeping
    pause_grace_s: Seconds = 10
    yield_load_percent: Annotated[int, Field(gt=0, le=100)] = 25
    yield_memory_bytes: Count = 384 * MIB
    yield_after_s: Seconds = 5
    yield_quiet_s: Seconds = 120
    yield_longest_s: Seconds = 1800
    sleep_busy_percent: Count = 50
    sleep_announce_s: Seconds = 2
    sleep_start_s: Seconds = 30
    wake_s: Seconds = 90
    wake_repeat_s: Seconds = 0.5
    wake_after_s: Seconds = 10
    wake_retry_s: Seconds = 300

    # Weights
    search_s: Seconds = 10
    search_entries: Count = 100_000
    found_models: Count = 256
    weights_hold_s: Seconds = 60
    copy_window_bytes: Count = 4 * MIB
    copy_delay_s: Seconds = 0.05
    copy_trial_s: Seconds = 2
    copy_stall_s: Seconds = 10
    copy_wait_s: Seconds = 30

    # The library
    models_per_card: Count = 8
    library_turn_s: Seconds = 10
    extra_copy_after_s: Seconds = 2
    extra_copy_calm_s: Seconds = 60
    load_retry_s: Seconds = 10

    # HTTP
    http_connections: Count = 4096
    http_quiet_s: Seconds = 10
    http_stall_s: Seconds = 60
    stored_response_bytes: Count = 128 * MIB
    stored_response_s: Seconds = 24 * 3600
    login_code_s: Seconds = 300
    login_session_s: Seconds = 12 * 3600

    # Agents
    agent_run_s: Seconds = 900
    agent_history_bytes: Count = 32 * MIB
    tool_start_s: Seconds = 30
    tool_call_s: Seconds = 60
    tool_calls_per_turn: Count = 16
    tool_result_chars: Count = 16_000
    tool_image_bytes: Count = 4 * MIB
    tool_message_bytes: Count = 16 * MIB

    # Monitoring
    usage_save_s: Seconds = 2
    usage_lock_s: Seconds = 2
    usage_unsaved_rows: Count = 10_000
    usage_models: Count = 1024
    usage_days: Annotated[int, Field(gt=0, le=36_600)] = 366
    failure_logs_per_minute: Count = 60
    alert_after_s: Seconds = 5
    alert_calm_s: Seconds = 900
    alerts_per_hour: Count = 20
    alert_backlog: Count = 20
    alert_tries: Annotated[int, Field(gt=0, le=20)] = 6
    alert_retry_s: Seconds = 5
    channel_send_s: Seconds = 15
    channel_message_chars: Count = 4000

    @model_validator(mode="after")
    def _agree(self) -> Self:
        for smaller, larger in (
            ("request_id_bytes", "envelope_bytes"),
            ("envelope_bytes", "frame_bytes"),
            ("frame_bytes", "backlog_bytes"),
            ("heartbeat_s", "box_silence_s"),
        ):
            if getattr(self, smaller) >= getattr(self, larger):
                raise ValueError(
                    f"{smaller} ({getattr(self, smaller)}) must be less than "
                    f"{larger} ({getattr(self, larger)})"
                )
        return self

    @property
    def payload_bytes(self) -> int:
        """The size of the largest request or answer, which leaves room for the envelope."""
        return self.frame_bytes - self.envelope_bytes

    @property
    def outbox_bytes(self) -> int:
        """How much a link may have unsent: all requests that its role may hold, and answers."""
        return self.waiting_bytes + self.backlog_bytes

    def window_admits(self, in_flight_bytes: int, size: int) -> bool:
        """Return whether one more request can go to a peer without filling its relay backlog."""
        return in_flight_bytes == 0 or in_flight_bytes + size <= self.backlog_bytes // 2
