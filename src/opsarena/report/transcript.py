"""Sample prompts and replies of a language model."""

from opsarena.report.replay import Replay

MOST_STEPS = 15


def transcript(replay: Replay) -> str:
    """The trained policy's first steps, as plain text. It is empty unless that is a language model."""
    lines, frames = [], replay["players"].get("trained", {}).get("frames", [])
    for number, frame in enumerate(frames[: 1 + MOST_STEPS]):
        for move in filter(lambda move: "prompt" in move, frame["moves"]):
            kind = "illegal reply" if move["illegal"] else "reply"
            heading = f"===== episode {replay['seed']}, step {number}, {move['agent']}"
            lines += [heading, move["prompt"], f"----- {kind}, for a reward of {move['reward']:.3f}", move["reply"], ""]
    return "\n".join(lines)
