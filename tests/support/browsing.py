"""Driving the viewer's page."""

import torch
from torch.testing import assert_close


def settled(page):
    page.wait_for_selector('body[aria-busy="false"]')
    return page


def click(page, selector, **options):
    page.click(selector, **options)
    settled(page)


def head(name):
    return f'[id="head-{name}"]'


def shown(page, side=0):
    spans = settled(page).locator(".text").nth(side).locator("span")
    return torch.tensor(spans.evaluate_all("all => all.map(span => +span.dataset.weight)"))


def assert_shows(found, expected, tolerance=6e-4):
    assert_close(found, expected.detach(), rtol=0, atol=tolerance)
