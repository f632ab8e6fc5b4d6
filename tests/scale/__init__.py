"""Many ranks, large files, slow storage and many machines."""
