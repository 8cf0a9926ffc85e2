"""Watches a changing screen through the openai SDK. Only tiles that changed are encoded again.

    glisk serve &
    python examples/screenshot_loop.py [--url http://127.0.0.1:8000/v1]

The screen is drawn here. For a real one, use PIL.ImageGrab.grab() in place of `screenshot`.
"""

import argparse
import base64
import io
import os

from openai import OpenAI
from PIL import Image, ImageDraw, ImageFont


def screenshot(percent):
    screen = Image.new("RGB", (1920, 1080), "#eef1f6")
    draw, font = ImageDraw.Draw(screen), ImageFont.load_default(56)
    draw.rectangle((0, 0, 1920, 110), "#1d3557")
    draw.text((40, 25), "Backup", "white", font)
    draw.text((1520, 900), f"{percent}% done", "black", font)
    file = io.BytesIO()
    screen.save(file, "PNG")  # Not JPEG, whose noise can spread to tiles that did not change.
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
client = OpenAI(base_url=parser.parse_args().url, api_key=os.environ.get("GLISK_API_KEY", "none"))
model = client.models.list().data[0].id

for percent in (15, 60, 95):
    content = [
        {"type": "image_url", "image_url": {"url": screenshot(percent)}},
        {"type": "text", "text": "What percentage is done?"},
    ]
    response = client.chat.completions.create(
        model=model,
        messages=[{"role": "user", "content": content}],
        temperature=0,
        max_tokens=24,
        extra_body={"return_metrics": True},
    )
    print(response.choices[0].message.content.strip())
    print(
        "({pieces_encoded} of {pieces} pieces encoded, {first_token_seconds:.1f} s)".format(
            **response.metrics
        )
    )
