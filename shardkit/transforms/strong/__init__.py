"""Strong augmentation: affine maps, blurring, erasing, and policies that draw among many operations."""
