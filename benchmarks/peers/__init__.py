"""The other tools' sides. They run in environments of their own, and import nothing of Shardline."""
