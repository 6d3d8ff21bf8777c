# Usage: rails_client.rb REDIS_ADDRESS RECIPE. Checks preheat's key with the recipe of docs/other-languages.md, then refills it.
require 'active_support/all'

module Rails
  def self.cache = @cache ||= ActiveSupport::Cache.lookup_store(:redis_cache_store, url: "redis://#{ARGV[0]}")
end
load ARGV[1]

expected = {
  'id' => 1, 'big' => 9_007_199_254_740_993, 'price' => BigDecimal('12345678901234567890.10'), 'weight' => BigDecimal('0.1'),
  'active' => true, 'note' => nil, 'name' => ":it's \\n \"é\" 商品 🛒\n", 'image' => '\x00ff',
  'token' => 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11', 'changed' => '2027-03-13T20:45:00.123456+00:00', 'day' => '2027-03-14',
  'opens' => '01:02:03.5', 'tags' => ['a', ':b c', nil], 'sizes' => [[BigDecimal('1.5'), 2], [3, 4]],
  'details' => { 'k' => [1, BigDecimal('2.5'), nil], ':e' => {} }, 'stock' => 7
}
actual = fetch_json('product:1') { raise 'miss' }
raise "expected #{expected}, actual #{actual}" unless actual == expected

stored = Rails.cache.read('product:1', raw: true)
Rails.cache.delete('product:1')
raise 'a miss differs from a hit' unless fetch_json('product:1') { stored } == expected
