"""One script a stage of dvc.yaml. Run each as `python -m stages.NAME`."""

from corpusmill.project.start_up import hasten

hasten()
