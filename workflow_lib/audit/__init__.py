"""What a checkpoint was made from, whether that still holds, and how it differs from another."""
