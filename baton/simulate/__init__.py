"""`baton simulate`: the real router and schedulers, with a cost model in place of the devices."""
