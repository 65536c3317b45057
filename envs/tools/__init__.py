"""The open search space as tools for a language model, in which everything is text.

Reading guide. `syntax` parses what a model types into calls. `primitives` says what each call
means in the `Schedule` API, and an `editing.Progress` accepts it if the open space has moves that
do the same. `legal_moves` writes the moves that a refusal offers. `schedule_tools` holds the
episode and its budget of measurements, and `demonstrations` plays a known schedule through it.
"""
