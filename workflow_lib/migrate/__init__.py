"""Other tools' configs to ours, and ours to MindSpeed-MM's."""
