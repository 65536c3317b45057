"""A stand-in for PyCUDA that runs PTX in the emulator. Its times are made up.

With the folder above on PYTHONPATH, anything that needs a GPU runs without one, slowly.
"""
