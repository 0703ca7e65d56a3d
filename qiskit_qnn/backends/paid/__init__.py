"""What all paid devices share: each job is journalled and charged, and none is paid for twice."""
