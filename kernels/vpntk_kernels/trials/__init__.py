"""Calls on made-up data: to check the kernels on a device, and to find the fastest way to run them there."""
