"""Every Prometheus metric, declared once."""
