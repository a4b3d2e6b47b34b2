"""Drawing a sample from a whole table. Each way to draw has a module; `draw` chooses one."""
