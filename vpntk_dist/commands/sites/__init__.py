"""Several sites, one release: a shared plan, and the merging of what each site releases by it."""
