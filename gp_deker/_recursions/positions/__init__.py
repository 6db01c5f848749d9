"""Kernels of networks whose units have positions, such as an image's pixels."""
