"""Images with annotated objects as a source: COCO, Pascal VOC and YOLO."""
