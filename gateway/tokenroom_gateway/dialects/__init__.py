"""Each dialect translates one vendor's HTTP API to our requests, and the results back."""
