from html.parser import HTMLParser

HOSTILE = "<img src=x onerror=\"window.hacked=1\"></script><script>window.hacked=1</script><a href='#'>a</a>"


class Page(HTMLParser):
    """What a browser would take for a page's elements, and what for its text."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.lasttag not in ("script", "style") or not self.cdata_elem:
            self.text += data

    def shows_as_text(self, hostile=HOSTILE):
        return hostile in self.text and not {"img", "a"} & set(self.tags) and self.tags.count("script") <= 2
