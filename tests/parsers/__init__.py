"""Tests of all that reads a string or a file.

Any input must give a result that works, or an `ms.Error`. `readers` says what that means for each
parser, `mutation` makes the inputs from `samples`, and `worst` has the costliest at each limit.
"""
