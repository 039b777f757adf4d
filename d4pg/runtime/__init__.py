"""Starting and supervising workers. Knows nothing of reinforcement learning. Private."""
