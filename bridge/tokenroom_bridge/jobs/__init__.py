"""The requests that the bridge has accepted, from their arrival to their one response."""
