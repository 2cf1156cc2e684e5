"""A GPU for machines that have none. It cannot be undone, so it gets a process of its own: `python -m gpu.pretend`.

It shows that a launch binds and compiles and that tensors are where they should be. It says nothing of speed, nor of
what the compiled code computes, since values come from Triton's interpreter.
"""
