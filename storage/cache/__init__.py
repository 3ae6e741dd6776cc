"""Remote files, through the download cache or streamed."""
