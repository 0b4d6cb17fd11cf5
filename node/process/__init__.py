"""What every process of a node needs: children, their messages, listening sockets and the machine's limits."""
