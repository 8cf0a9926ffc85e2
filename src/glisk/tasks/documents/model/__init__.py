"""Has a model read a page, or a region of one."""
