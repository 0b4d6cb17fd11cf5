"""Pictures into a text model: its processor and tower, their place in the schedule, and their way into a batch."""
