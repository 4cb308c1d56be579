"""The box as a peer in its room: heartbeats, and the requests that arrive over the relay."""
