"""/v1/videos: each video is a job in the store, which any router can answer for and finish."""
