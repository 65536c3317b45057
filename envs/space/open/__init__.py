"""The open search space, in which an agent chooses the primitives themselves.

Reading guide. A *move* is a tuple of a primitive's name, a stage and the primitive's arguments,
such as `("split", "C", "i", 8)`. `moves` has a class for each primitive, which proposes arguments
and applies them. A `Position` knows which moves are legal in a schedule, within the `limits`. The
`rule` asks for one move after another, a part at a time. `imitation` and `mutators` write moves,
and turn them into that rule's answers.
"""
