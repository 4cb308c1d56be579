"""The containers' health check: prints what /health on the given port says, and exits with it."""

import http.client
import sys

# Not urllib, which would send this to a proxy that the environment names.
connection = http.client.HTTPConnection("127.0.0.1", int(sys.argv[1]), timeout=9)
try:
    connection.request("GET", "/health")
    response = connection.getresponse()
    print(response.read().decode())
except (OSError, http.client.HTTPException) as error:
    sys.exit(f"No answer: {error}")
sys.exit(0 if response.status == 200 else 1)
