"""This package measures a task's own metric: top-1, mAP or mIoU.

Each photo leaves a small table of what was right and wrong. A metric of any set of photos, and so a
bootstrap, is computed from those tables alone.
"""
