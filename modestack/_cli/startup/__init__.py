"""`--children` puts this folder on PYTHONPATH, so that each new Python runs `sitecustomize`."""
