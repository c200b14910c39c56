"""The README's picture, as SVG: each trainer's score against its seconds of training."""

import math

from .study import Json

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 720, 340, 56, 560, 44, 290
COLOURS, GREY = ("#0969da", "#bc4c00"), "#57606a"


def draw(result: Json) -> str:
    longest = max(curve[-1]["seconds"] for curve in result["curves"].values())
    tick = 10 * math.ceil(longest / 60)

    def x(seconds: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * seconds / longest, 1)

    def y(score: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * score, 1)

    def text(left: float, top: float, words: str, anchor: str = "start", colour: str = GREY) -> str:
        return f'<text x="{left}" y="{top + 4:.1f}" text-anchor="{anchor}" fill="{colour}">{words}</text>'

    def level(score: float, style: str) -> str:
        return f'<path d="M{LEFT} {y(score)}H{RIGHT}" {style}/>'

    cores = result["hardware"]["threads"]
    parts = [
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(
            LEFT, 16, f"Test accuracy on {result['labels']} banking intents, learned from rewards alone", colour="black"
        ),
        text((LEFT + RIGHT) / 2, BOTTOM + 36, f"Seconds of training on {cores} CPU core{'s' * (cores > 1)}", "middle"),
        *(level(n / 4, 'stroke="#d8dee4"') + text(LEFT - 8, y(n / 4), f"{n / 4:.0%}", "end") for n in range(5)),
        *(text(x(seconds), BOTTOM + 14, str(seconds), "middle") for seconds in range(0, int(longest) + 1, tick)),
        level(result["tf_idf"], f'stroke="{GREY}" stroke-dasharray="5 4"'),
    ]
    ends = [(result["tf_idf"], "TF-IDF", GREY)]
    for (name, curve), colour in zip(result["curves"].items(), COLOURS, strict=True):
        points = [(x(point["seconds"]), y(point["score"])) for point in curve]
        path = " ".join(f"{left},{top}" for left, top in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="2.5"/>')
        parts += [f'<circle cx="{left}" cy="{top}" r="3.5" fill="{colour}"/>' for left, top in points]
        ends.append((curve[-1]["score"], name, colour))
    top = 0.0
    for score, name, colour in sorted(ends, reverse=True):
        top = max(y(score), top + 17)  # Labels of close scores must not overlap.
        parts.append(text(RIGHT + 10, top, f"{name} {score:.1%}", colour=colour))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" width="{WIDTH}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="14">', *parts, "</svg>\n"])
