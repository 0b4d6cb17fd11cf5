"""The routes for operators and nodes: those that watch the cluster, and those that change it."""
