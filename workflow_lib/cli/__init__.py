"""The `shardline` command. Each module holds the commands of one topic, and little but their output."""
