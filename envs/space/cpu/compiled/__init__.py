"""The CPU rules that are compiled; `common.native` says what such code may use.

Reading guide. A rule is a function that takes a `Play` and one stage. It works on a compact graph,
and gets each answer with `recall(play) or ask(play, question)`. If the answer is not known yet,
`ask` raises `Paused`, and the function is called again once it is. So a rule changes nothing
before its last question, or else it calls `play.settle()` and goes on in a new `phase`.

`driver` runs the rules. `rules` offers each as a plain generator, for any list of rules, and
`space` runs the default list with no Python in between.
"""
