"""The forwarder, which passes bytes on a rented server, and the hub's end of it.

Everything connects to the forwarder's one port, and the first byte says who it is:

- A member begins TLS with the hub.
- The hub sends `CONTROL`, and then begins TLS with the forwarder. Over that connection it shows
  its secret, and hears of each member that arrives.
- For each member, the hub connects again and sends `PICK_UP` and that member's ticket. From then
  on the forwarder copies bytes between the two.
"""
