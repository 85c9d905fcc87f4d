"""The small core: plain data, what each kind of plugin provides, and how rewards add up."""
