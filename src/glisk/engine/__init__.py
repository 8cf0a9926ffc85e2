"""The scheduler, its caches and the step loop. Nothing here names a family or a back end."""
