"""Write outputs atomically, under a lock, and with the permissions of their inputs."""
