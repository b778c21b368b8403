"""Who holds which page of the key-value cache. The pages are the runner's: only `store` reads their bytes."""
