"""What the text and diffusion schedulers share: tasks, the leases that they run under, and steps."""
