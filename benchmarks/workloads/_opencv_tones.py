"""torchvision's changes of colour, each in OpenCV's quickest form. Images are uint8, with blue first."""

import numpy as np

LEVELS = np.arange(256, dtype=np.uint8)
GREY = np.array([0.114, 0.587, 0.2989])


def brightness(image, factor):
    import cv2

    return cv2.convertScaleAbs(image, alpha=factor)


def contrast(image, factor):
    import cv2

    return cv2.addWeighted(image, factor, image, 0, (1 - factor) * (GREY @ cv2.mean(image)[:3]))


def saturation(image, factor):
    import cv2

    return cv2.transform(image, factor * np.eye(3) + (1 - factor) * GREY)


def hue(image, turns):
    import cv2

    table = np.stack([np.roll(LEVELS, -round(turns * 256)), LEVELS, LEVELS], axis=1)[None]
    hsv = cv2.cvtColor(image, cv2.COLOR_BGR2HSV_FULL)
    return cv2.cvtColor(cv2.LUT(hsv, table, dst=hsv), cv2.COLOR_HSV2BGR_FULL)
