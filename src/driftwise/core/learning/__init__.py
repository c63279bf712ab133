"""What methods learn with: losses, optimizer, teacher, replay, random draws and augmentations."""
