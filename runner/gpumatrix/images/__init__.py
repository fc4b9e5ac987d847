"""Makes the images that tests run in. Start at recipe.py.

What to install:  requirements.py for the dependencies, project.py for the project itself.
How to build it:  build_docker.py and build_apptainer.py from a recipe, build_venv.py for the process runtime.
"""
