"""From files to augmented views: sources, scenarios, the loader and augmentation."""
