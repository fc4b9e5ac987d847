"""Makes the images that tests run in. Start at recipe.py.

What to install:  environment.py for the lock and the requirements, project.py for the project and its dependencies.
Who installs it:  the scripts in inside/, which the image's own Python runs in every runtime.
How to build it:  build_docker.py and build_apptainer.py from a recipe, build_venv.py for the process runtime.
"""
