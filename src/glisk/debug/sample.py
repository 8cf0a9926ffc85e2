"""An image that Glisk draws itself, so that a model can be tried without any file."""

from PIL import Image, ImageDraw, ImageFont


def draw_ticket(number: int = 4217) -> Image.Image:
    image = Image.new("RGB", (800, 400), "#1d3557")
    draw = ImageDraw.Draw(image)
    draw.rounded_rectangle((40, 40, 760, 360), 28, "#fdf6e3")
    draw.text((400, 110), "TICKET NUMBER", "#1d3557", ImageFont.load_default(48), "mm")
    draw.text((400, 245), str(number), "#c1121f", ImageFont.load_default(160), "mm")
    return image
