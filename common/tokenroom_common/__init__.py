"""What the roles share: the connection to the relay, settings, stored files and signatures."""
