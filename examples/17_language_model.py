"""A language model schedules a matrix product, after it has been shown one worked example.

It needs `pip install transformers torch`, and downloads the model. With `--scripted` it needs
neither. Calls are plain text here, so the model's chat template need not know about tools.
"""

import argparse
import re

import numpy as np

import metaschedule as ms

SYSTEM = (
    "You optimise loop nests. Answer with calls alone, one on each line. "
    "A line `undo()` or `measure()` uses that tool."
)
SCRIPT = [
    'C.vectorize("k")',  # refused, as k is a reduction loop
    'C.split("i", 4)\nC.split("j", 32)\nC.reorder("i_0", "j_0", "k", "i_1", "j_1")',
    'C.unroll("i_1")\nC.vectorize("j_1")\nC.parallel("i_0")\nmeasure()',
]


def language_model(name, seed):
    """Returns a function from the conversation so far to the model's next message."""
    import transformers

    transformers.set_seed(seed)
    chat = transformers.pipeline("text-generation", model=name)

    def reply(messages):
        (result,) = chat(messages, max_new_tokens=256, do_sample=True, temperature=0.7)
        return result["generated_text"][-1]["content"]

    return reply


def worked_example(tools):
    """The conversation that makes the best of some default schedules, of another workload."""
    samples = ms.Space("matmul(m=96, n=128, k=64)").samples(np.random.default_rng(0), 64)
    best = samples[np.argmin(ms.CostModel.pretrained().predict(samples))]
    for message in ms.demonstration(tools, best)[:-2]:  # without its last turn, which measures
        if message["role"] == "assistant":
            arguments = message["tool_calls"][0]["function"]["arguments"]
            yield {"role": "assistant", "content": arguments["calls"]}
        else:
            yield {"role": "user", "content": message["content"]}


def use_tools(tools, text):
    """Applies what comes before the first `undo()` or `measure()`, and then uses that tool."""
    calls, *rest = re.split(r"\b(undo|measure)\(\)", text, maxsplit=1)
    results = [tools.apply(calls)] if calls.strip(" \n`") or not rest else []
    if rest:
        results.append(tools.undo() if rest[0] == "undo" else tools.measure())
    return "\n".join(results)


def play(tools, reply, turns):
    messages = [{"role": "system", "content": SYSTEM}, *worked_example(tools)]
    messages[-1]["content"] += f"\n\n{tools.reset()}"
    for _ in range(turns):
        result = use_tools(tools, text := reply(messages))
        print(f"--- model\n{text}\n--- tools\n{result}")
        messages += [{"role": "assistant", "content": text}, {"role": "user", "content": result}]
    print(f"--- the last schedule\n{tools.measure()}")
    return tools.reward


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reward", default="model", help="or measure, to time real kernels")
    parser.add_argument("--scripted", action="store_true", help="fixed replies, with no model")
    args = parser.parse_args()

    tools = ms.ScheduleTools("matmul(m=256, n=256, k=256)", reward=args.reward)
    tools.measure()
    plain = tools.reward
    if args.scripted:
        replies = iter(SCRIPT)
        reward = play(tools, lambda messages: next(replies), len(SCRIPT))
    else:
        reward = play(tools, language_model(args.model, args.seed), args.turns)
    print(f"reward {reward:.3f}, and {plain:.3f} for the plain loop nest")
