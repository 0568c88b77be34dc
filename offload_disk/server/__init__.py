"""A loaded model behind HTTP: a page, and OpenAI's API for images and videos.

A request passes `access`, is read by `fields`, and becomes one of the `jobs`. `openai_api` and `page` are the routes.
"""
