"""Settings, resolution, the plan cache, the callable operator and the fallback path."""
